"""Training, evaluating and predicting: the code that joins configs, data, models and files."""
