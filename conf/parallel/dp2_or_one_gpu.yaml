# Two ranks, except on a machine with just one GPU, which would otherwise stay idle.
dp: ${ranks_that_fit:2,${device}}
