# Two CPU processes on one machine. accelerate's --cpu flag would start only one, so this uses its GPU launcher;
# with no GPU visible, the trainer joins the processes on the CPU.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
mixed_precision: "no"
use_cpu: false
