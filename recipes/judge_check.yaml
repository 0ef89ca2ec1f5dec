# Test LongReward's judges, modes and checkers on faults planted in your own answers.
job: judge_check
reward: {kind: longreward}
