# One rank holds the whole model. On CUDA, dp fills the GPUs.
tp: 1
pp: 1
cp: 1
