"""The models. Each is one module here, with a `MODEL` class, and one file in conf/model."""
