"""Where release 0.1 kept the message classes. Its pickles name these modules."""
