"""The frameworks are optional."""

import processes


def test_no_framework_is_imported_and_a_missing_one_gives_the_command():
    output = processes.run(
        """
        assert not {"torch", "keras"} & set(sys.modules)
        os.environ["KERAS_BACKEND"] = "jax"
        for missing in None, "keras":
            if missing:
                sys.modules[missing] = None
            try:
                import sparsa.keras
            except ImportError as error:
                assert isinstance(error, sa.SparsaError)
                print(error)
        """
    )
    backend, missing = output.splitlines()
    assert "KERAS_BACKEND=torch" in backend and 'pip install ".[keras]"' in missing
