from distfp8.tensor_parallel.configuration import UserBufferQuantizationMode, destroy_ub, initialize_ub

__all__ = ["UserBufferQuantizationMode", "destroy_ub", "initialize_ub"]
