"""`ScheduleCallback` (in `hooks`) and the parts that its hooks hand over to."""
