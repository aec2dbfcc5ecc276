"""What turns a model into a Lightning fit: optimisation, validation, selection and CUDA graphs."""
