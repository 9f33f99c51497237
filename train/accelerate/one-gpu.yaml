# One GPU, which is also what `diffusionlm train` uses with no launcher.
compute_environment: LOCAL_MACHINE
distributed_type: "NO"
num_machines: 1
num_processes: 1
mixed_precision: "no"  # the trainer chooses its own; see --dtype
use_cpu: false
