from collections import Counter

from parity.backends.sim.faults import KINDS
from parity.selftest.population import drawn, faulty_kernels, honest_kernels
from parity.selftest.split import held_out

REGISTERED = {name: ["float32", "float16"] for name in ("exp", "exp_grad", "matmul", "softmax", "sum", "dropout")}


def test_the_held_out_part_never_moves():
    assert [name for name in ("tf32", "truncate", "tail", "bias", "coarse") if held_out(kind=name)] == [
        "tf32",
        "tail",
        "coarse",
    ]
    names = [f"kernel{i}" for i in range(900)]
    assert 270 < sum(map(held_out, names)) < 330
    assert all(held_out(name) == held_out(f"{name}_grad") for name in names)


def test_a_faulty_kernel_says_how_to_plant_and_find_it():
    by_spec = {kernel.spec: kernel for kernel in faulty_kernels(REGISTERED)}
    assert by_spec["matmul@float32:tf32"].cause == "tf32"
    assert by_spec["sum@float16:half_accumulator"].ops[0].name == "sum"
    assert by_spec["exp_grad@float16:zero"].variant == "grad"
    assert "matmul@float16:tf32" not in by_spec
    assert not any(KINDS[planted.kind].honest or planted.kernel == "dropout" for planted in by_spec.values())
    assert {kernel.kind for kernel in honest_kernels(REGISTERED)} >= {"pairwise", "fma", "ulp"}


def test_a_draw_is_seeded_and_keeps_every_kind():
    population = faulty_kernels(REGISTERED)
    sample = drawn(population, 2, seed=0)
    assert sample == drawn(reversed(population), 2, seed=0) != drawn(population, 2, seed=1)
    sizes = Counter(planted.kind for planted in population)
    assert Counter(planted.kind for planted in sample) == {kind: min(size, 2) for kind, size in sizes.items()}
