"""The shared-prompt pass, and the loading, chat templates, kernels and sampling around it."""
