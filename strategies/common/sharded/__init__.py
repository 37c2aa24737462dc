"""Models that are larger than a device: sharded weights, on FSDP2, and layers that are split."""
