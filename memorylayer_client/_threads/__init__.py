"""Thread records and their lists. A thread's messages are the job of `_transcript/`."""
