# Align a policy on thumbs up and down, by KTO.
job: kto
