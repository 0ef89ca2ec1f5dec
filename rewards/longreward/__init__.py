"""LongReward (arXiv 2410.21252): a judge rates a response to a long document on four dimensions."""
