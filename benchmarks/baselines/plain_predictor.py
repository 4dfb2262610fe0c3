"""Load an export, run it on the CPU and on sim, and compare. It knows nothing of the suite."""

import sys

import numpy as np
from paddle import inference

program, weights, shape = sys.argv[1], sys.argv[2], [int(size) for size in sys.argv[3].split(",")]
values, results = np.random.default_rng(0).standard_normal(shape, "float32"), []
for device in ("cpu", "intel_hpu"):
    config = inference.Config(program, weights)
    config.disable_mkldnn()
    if device != "cpu":
        config.enable_custom_device(device)
    predictor = inference.create_predictor(config)
    predictor.get_input_handle(predictor.get_input_names()[0]).copy_from_cpu(values)
    predictor.run()
    results.append(predictor.get_output_handle(predictor.get_output_names()[0]).copy_to_cpu())
print(np.abs(results[0] - results[1]).max())
