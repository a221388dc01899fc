"""Every difference between the supported JAX versions, and every private JAX import."""

from graphopt.compat.calls import TangentHook, bind_call, call_primitive
from graphopt.compat.jaxprs import (
    Jaxpr,
    close_jaxpr,
    consts_of,
    drop_dead_code,
    equations,
    is_annotated,
    is_dynamic,
    is_jaxpr,
    is_plain_jit,
    is_threefry_partitionable,
    lift_consts,
    open_jaxpr,
    positional_effects,
    rebuild_jaxpr,
    scan_carry_count,
    scan_invariant_count,
    scan_params_by_count,
)
from graphopt.compat.lowering import (
    can_run_on,
    default_device,
    lower_for_each_device,
    lowering_devices,
    lowering_platform,
    lowering_program,
    on_one_device,
    traced_lowering,
    undone_on_failure,
)
from graphopt.compat.sharded_types import (
    awaits_sum,
    entries,
    has_named_axes,
    inside_shard_map,
    is_on_device,
    is_sharded,
    partitions,
    varying_axes,
)
from graphopt.compat.sources import (
    BACKWARD,
    caching_by_metadata_too,
    called_from,
    current_source,
    frames,
    name_of,
    scoped,
    scopes,
    unscoped,
)
from graphopt.compat.tracing import (
    declared_shardings,
    function_name,
    is_staging,
    jit,
    lowerable_jaxpr,
    present_as,
)
from graphopt.compat.versions import (
    CPU_FUSES_ACROSS_BARRIERS,
    CPU_LIBRARY_REFUSES_TRANSPOSED_DOTS,
    CPU_VECTORISES_SINES,
    FILLING_GATHER_SATURATES_UNSIGNED,
    HAS_MOSAIC_GPU,
    JAX_VERSION,
    MOSAIC_ASSIGNMENT_REJECTS_CONFLICTS,
    SLOW_TRANSPOSED_BFLOAT16_DOTS,
    has_cudnn_attention,
)
