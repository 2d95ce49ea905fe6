"""What the tests share: probes, loops and data, ways to run commands, and programs that run on several ranks."""
