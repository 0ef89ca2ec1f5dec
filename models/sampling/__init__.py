"""Sampling several responses from one prefill of each prompt."""
