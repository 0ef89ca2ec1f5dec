# Align a policy by RLOO against any reward, with vLLM if you have it.
job: rloo
