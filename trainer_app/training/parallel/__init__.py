"""How the model is spread over the ranks. `base.Parallelism` says what each kind must do."""
