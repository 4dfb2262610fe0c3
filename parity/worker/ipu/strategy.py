"""An `IpuStrategy` with everything pinned that affects the numbers."""

from __future__ import annotations

from typing import Any

import paddle


def strategy(
    *,
    training: bool,
    half: bool,
    micro_batch: int = 1,
    accumulate: int = 1,
    seed: int = 0,
    num_ipus: int = 1,
    pipelining: bool = False,
    half_partials: bool = False,
    stochastic_rounding: bool = False,
) -> Any:
    """The graph is sharded evenly over `num_ipus`. In dynamic mode this patches Paddle, until `release_patch`."""
    sharded, partials = num_ipus > 1, "half" if half_partials and half else "float"
    made = paddle.static.IpuStrategy()
    made.set_graph_config(num_ipus, training, micro_batch, enable_manual_shard=sharded)
    made.set_pipelining_config(pipelining, 1, accumulate > 1, accumulate)
    made.set_precision_config(enable_fp16=half)
    made.set_options(
        {
            "need_avg_shard": sharded,
            "random_seed": seed,
            "enable_stochastic_rounding": stochastic_rounding,
            "partials_type_matmuls": partials,
            "convolution_options": {"partialsType": partials},
        }
    )
    return made
