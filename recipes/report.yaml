# Put several finished runs side by side, with paired differences between their benchmarks.
job: report
