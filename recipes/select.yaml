# Choose the pairs most worth a vote, as a spreadsheet.
job: select
