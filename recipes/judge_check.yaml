# Test a LongReward judge on faults planted in your own answers.
job: judge_check
reward: {kind: longreward}
