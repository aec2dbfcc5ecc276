accelerator: auto     # a CUDA GPU if there is one, else the CPU
devices: 1            # a count, or a list of GPU numbers
num_nodes: 1
max_epochs: 1000
precision: float32    # bfloat16 speeds up the large products on a GPU; the time loops stay in float32
cuda_graph: auto      # true raises an error where auto falls back to plain launches
