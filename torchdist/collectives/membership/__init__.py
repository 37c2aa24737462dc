"""Who is in a job that may lose and gain ranks. It needs no monitor, so it outlives any rank."""
