# Measure the length and markdown bias of data, a reward and policies.
job: style
