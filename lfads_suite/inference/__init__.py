"""Running a trained model: on a recording in chunks, or one bin at a time. Models are known only by `protocol`."""
