"""Speed and memory beside peers. Run from the root of a clone, as `make bench` and `make gpu-check` do."""
