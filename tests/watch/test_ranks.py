"""`parity watch` joins the ranks' records of their collectives."""

import sys

import pytest

SCRIPT = """
    import numpy as np, paddle
    from paddle import distributed as dist, nn
    from paddle.distributed import fleet

    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = {"dp_degree": 1, "pp_degree": 2}
    strategy.pipeline_configs = {"accumulate_steps": 2, "micro_batch_size": 4}
    fleet.init(is_collective=True, strategy=strategy)
    rank = dist.get_rank()
    rng = np.random.default_rng(rank)
    new = lambda *shape: paddle.to_tensor(rng.normal(size=shape).astype("float32"))

    replicated = paddle.DataParallel(nn.Linear(8, 40))
    stages = fleet.meta_parallel.PipelineLayer([nn.Linear(8, 9), nn.Linear(9, 4)], 2, loss_fn=nn.MSELoss())
    pipeline = fleet.distributed_model(stages)
    updater = fleet.distributed_optimizer(paddle.optimizer.SGD(0.1, parameters=stages.parameters()))
    for step in range(2):
        replicated(new(4, 8)).mean().backward()
        pipeline.train_batch([new(8, 8), new(8, 4)], updater)

    dist.reduce(new(20_000), dst=1, op=dist.ReduceOp.MAX, sync_op=False).wait()
    dist.all_gather([], new(40))
    dist.stream.reduce_scatter(new(40), new(80), use_calc_stream=True)
    dist.alltoall_single(new(41 + rank, 2), new(40 + 3 * rank, 2), [[1, 39], [40, 3]][rank], [[1, 40], [39, 3]][rank])
    dist.scatter(new(40), [new(40), new(40)] if rank else None, src=1)
    dist.gather(new(40), [] if rank else None, dst=1)
"""
ENTRIES = [f"xccl_{name}" for name in ("all_reduce", "reduce", "all_gather", "reduce_scatter", "all_to_all", "send")]


def watch(project, faults):
    project.write("train.py", SCRIPT)
    launch = [sys.executable, "-m", "paddle.distributed.launch", "--host", "127.0.0.1", "--devices", "0,1", "train.py"]
    env = {"PARITY_SIM_DEVICES": "2", "PARITY_SIM_FAULTS": faults}
    return project.parity("watch", "--device", "sim", "--report", "report", "--", *launch, **env)


def test_honest_collectives_pass(project):
    run = watch(project, "")
    assert run.returncode == 0, run.stdout
    assert set(ENTRIES) <= {result["name"] for result in project.results() if result["verdict"] == "pass"}


@pytest.mark.slow
def test_each_wrong_entry_is_named_and_no_kernel(project):
    run = watch(project, ";".join(f"{entry}@float32:tail,tile=33" for entry in ENTRIES))
    assert run.returncode == 1, run.stdout
    assert {result["kernel"] for result in project.results() if result["verdict"] == "fail"} == set(ENTRIES)
