"""All use of other libraries' private parts, one module for each library.

`tests/models/test_private_parts.py` fails when a library changes one of them. The private methods of
`transformers.Trainer` are overridden in `train/engine/hf_trainer.py`.
"""
