"""A run's life, in order.

train.py          from the user's options to the loop, in each process
plan/             decide everything that the user left open
init.py           the first weights
loop.py           step, validate, sample and save, until the end
step.py           one optimizer step over micro-batches, with losses.py and optimizers.py
callback.py       the user's `on_step`
checkpointing.py  write and restore checkpoints, in the folder of run_folder.py
"""
