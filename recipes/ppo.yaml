# Align a policy by PPO against any reward.
job: ppo
