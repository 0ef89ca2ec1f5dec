# List the training rows whose labels are likeliest to be wrong.
job: audit
