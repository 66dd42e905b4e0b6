"""A worker of several processes, each with a device and a part of every layer.

They meet through gRPC, which tells who has gone and why, and all else crosses torch.distributed.
"""
