"""Takes two steps under a split, in each of its processes, and keeps the whole gradients."""

import gc
import re
from dataclasses import replace
from pathlib import Path

import torch
from helpers import planned, trainer_for

from treadle.launch.ranks import RankInfo
from treadle.parallel.process_group import ProcessGroup
from treadle.training.checkpointing import build_trainer

CPU = torch.device("cpu")


def two_steps(options, split):
    """The second is short of rows, and shows whether the first updated rightly. A third is not finite."""
    options = {"precision": "fp32", **options}
    trainer, grads, trained = trainer_for(CPU, split, **options), [], planned(**options)[1].shapes_only()[1]
    sharded, update = trainer.sharded, trainer.optimizer.update

    def keeping(held, scalars):
        whole = {name: sharded.gather_to_first(name, held.get(name), sharded.specs[name].shape) for name in trained}
        grads.append({name: each.clone() for name, each in whole.items() if each is not None})
        update(held, scalars)

    trainer.optimizer.update = keeping
    metrics = [trainer.step(1, range(5), 1e-3), trainer.step(2, range(5, 6), 1e-3)]
    trainer.optimizer.update, before = update, [each.clone() for each in sharded.weights.values()]
    if all(
        place == getattr(split, axis) - 1 for axis, place in sharded.coordinates.items()
    ):  # in the last process alone
        trainer.model.register_forward_hook(lambda _, __, out: out._replace(hidden=out.hidden * torch.nan))
    assert trainer.step(3, range(6, 11), 1e-3)["skipped"] and trainer.optimizer.updates == 2
    assert all(map(torch.equal, before, sharded.weights.values()))
    state = [each for parts in trainer.optimizer.state.values() for each in parts.values()]
    held = sum(each.untyped_storage().nbytes() for each in [*sharded.weights.values(), *state])
    return {
        "metrics": metrics,
        "grads": grads,
        "held": held,
        "shapes": {name: tuple(each.shape) for name, each in sharded.weights.items()},
    }


def in_one_process(rank, split, cases, folder):
    torch.set_num_threads(1)
    with ProcessGroup(RankInfo(rank, split.processes, rank, split.processes, f"file://{folder}/meeting")).joined(
        CPU, True
    ):
        results = {name: two_steps(options, split) for name, options in cases.items()}
    if rank == 0:
        torch.save(results, folder / "results.pt")
    threads = [path.read_text() for path in Path("/proc/self/task").glob("*/comm")]
    assert not [name for name in threads if "gloo" in name]  # one that outlived its group could abort the exit


def peak_of_loading(rank, split, options, folder):
    def resident(field):
        return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024

    with ProcessGroup(RankInfo(rank, split.processes, rank, split.processes, f"file://{folder}/meeting")).joined(
        CPU, True
    ):
        job, workload, record, _ = planned(**options)
        arguments = (job, replace(workload, split=split), record.settings, CPU, None)
        build_trainer(*arguments)  # which imports and compiles what it needs
        gc.collect()
        Path("/proc/self/clear_refs").write_text("5")
        before = resident("VmRSS")
        build_trainer(*arguments)
        (folder / f"peak-{rank}").write_text(str(resident("VmHWM") - before))
