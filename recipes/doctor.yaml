# Check this machine: versions, devices, NCCL, DeepSpeed, and each fast path beside the plain computation.
job: doctor
