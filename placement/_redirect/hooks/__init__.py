"""What rewritten code calls, once torch is there.

`torch.compile` traces much of it and of what it calls, so that stays plain. It loads as
`import torch` ends, perhaps in the middle of importing one of our own modules, so it imports the
other rooms only inside functions.
"""
