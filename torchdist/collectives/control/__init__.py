"""Small messages between the processes of a job: who is alive, who waits, who gave up."""
