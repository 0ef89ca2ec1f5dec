"""The command, recipe loading, process launch and the loop of stages."""
