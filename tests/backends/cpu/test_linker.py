from processes import run


def test_code_loads_however_nearly_its_table_of_addresses_fills_a_page():
    """Each mention of an external variable takes a word of the table, and so does each external function."""
    script = r"""
        import ctypes
        from sparsa.backends.llvm.machine import compile_text, host_target
        from sparsa.backends.cpu.runtime.linker import Library, define_symbol

        variable, callback = ctypes.c_int64(3), ctypes.CFUNCTYPE(ctypes.c_int64)(lambda: 5)
        define_symbol("variable", ctypes.addressof(variable))
        calls = "@variable = external global i64\n"
        for n in range(60):
            define_symbol(f"outer{n}", ctypes.cast(callback, ctypes.c_void_p).value)
            calls += f"declare i64 @outer{n}()\ndefine i64 @call{n}() {{ %v = call i64 @outer{n}() ret i64 %v }}\n"
        for mentions in 0, 250, 490, 1010:
            loads = (f"define i64 @load{n}() {{ %v = load i64, ptr @variable ret i64 %v }}\n" for n in range(mentions))
            library = Library(compile_text(calls + "".join(loads), host_target()), True)
            print(ctypes.CFUNCTYPE(ctypes.c_int64)(library.address(f"load{mentions - 1}" if mentions else "call59"))())
    """
    assert run(script).split() == ["5", "3", "3", "3"]


def test_code_loads_however_many_kernels_it_calls():
    script = r"""
        import ctypes
        from sparsa.backends.llvm.machine import compile_lightly, host_target
        from sparsa.backends.cpu.runtime.linker import Library, define_symbol

        calls = []
        callback = ctypes.CFUNCTYPE(None)(lambda: calls.append(1))
        for n in range(2100):
            define_symbol(f"outer{n}", ctypes.cast(callback, ctypes.c_void_p).value)
        for count in 255, 511, 520, 2100:
            declared = "".join(f"declare void @outer{n}()\n" for n in range(count))
            body = "".join(f"call void @outer{n}()\n" for n in range(count))
            code = compile_lightly(f"{declared}define void @all() {{ {body} ret void }}", host_target())
            library = Library(code, True)
            ctypes.CFUNCTYPE(None)(library.address("all"))()
        print(len(calls))
    """
    assert run(script) == "3386"


def test_a_signal_is_handled_outside_llvmlite_and_is_not_lost(tmp_path):
    """A signal comes at every point inside llvmlite, whose wrappers do not survive an exception."""
    script = """
        import signal, traceback
        places, x = [], np.arange(3.0)

        def is_llvm(name):
            return os.path.join("llvmlite", "binding") in name

        def send(frame, *_):
            if is_llvm(frame.f_code.co_filename):
                signal.raise_signal(signal.SIGINT)

        def note(*_):
            places.append(any(is_llvm(frame.filename) for frame in traceback.extract_stack()))

        for number, handler in enumerate([note, signal.default_int_handler]):
            signal.signal(signal.SIGINT, handler)
            sys.setprofile(send)
            try:
                print(sa.compute(f"y[i] = x[i] + {number}", x=x).sum())
            except KeyboardInterrupt:
                print("interrupted")
            sys.setprofile(None)
            assert signal.getsignal(signal.SIGINT) is handler
        print(set(places), sa.compute("y[i] = x[i] + 1", x=x).sum())
    """
    assert run(script, SPARSA_CACHE_DIR=tmp_path).split() == ["3.0", "interrupted", "{False}", "6.0"]
