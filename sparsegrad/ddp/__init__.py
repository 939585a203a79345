"""The adapter for DistributedDataParallel: all knowledge of buckets and Join."""
