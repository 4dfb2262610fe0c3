"""Faults in the fused, Fourier and graph kernels are found by the general samples, and the right kernel is named."""

from dataclasses import replace

import pytest

from parity.backends.base import Target
from parity.backends.sim.backend import sim
from parity.cases.ops import catalogue
from parity.checks.ops.check import OpCheck

FAULTS = {
    "fused_rotary_position_embedding_grad:own_sine": "fused_rotary_position_embedding",
    "fused_rotary_position_embedding:ignored_input,input=position_ids": "fused_rotary_position_embedding",
    "fused_rms_norm_quant:epsilon": "fused_rms_norm",
    "fused_bias_act:ignored_input,input=bias": "fused_bias_act.dequantized",
    "fused_gemm_epilogue_grad:scale,output=bias_grad,factor=1.001": "fused_linear",
    "fused_dropout_add_grad:attribute,name=p,value=0.25": "fused_dropout_add.kernel",
    "flash_attn:attribute,name=causal,value=0": "flash_attention",
    "flashmask_attention_grad:scale,factor=1.001": "flashmask_attention",
    "masked_multihead_attention:ignored_input,input=src_mask": "masked_multihead_attention",
    "fft_r2c:scale,factor=1.001": "fft.rfft",
    "fft_c2r_grad:scale,factor=1.001": "fft.irfft.parts",
    "send_u_recv:row": "send_u_recv",
    "segment_pool_grad:scale,factor=1.001": "segment_mean",
}


@pytest.mark.parametrize(("fault", "name"), FAULTS.items())
def test_the_typical_samples_find_a_fault(sim_env, pool, fault, name):
    op = catalogue()[name]
    variant = "grad" if "_grad:" in fault and not op.random else ""

    def evidence(faults):
        target = Target(sim(faults=faults), "eager", "float32" if "float32" in op.dtypes else op.dtypes[0])
        check = OpCheck(name=name, target=target, variant=variant, op=op, repeats=1)
        samples = [sample for sample in check.samples(pool.settings) if sample.name == "typical" or "=" in sample.name]
        return replace(check, given=tuple(samples)).run(pool)

    assert not evidence("").wrong
    found = evidence(fault)
    assert found.wrong
    assert fault.startswith(found.kernel)
