"""Options shared by tests/ and bench/."""


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="cpu, or cuda to run everything that can on a GPU")
    parser.addoption("--engine", action="append", help="the engine for tests that take any; may be repeated")
    parser.addoption("--full", action="store_true", help="run every case of every test, and the tests marked full")
    parser.addoption("--rest", action="store_true", help="run what --full adds to the short run")
    parser.addoption("--long", action="store_true", help="as --full, and also the tests marked long; every benchmark")
    parser.addoption("--small", action="store_true", help="run each benchmark once on small sets, for correctness only")
    parser.addoption("--seeds", type=int, default=2, help="how many runs each loss in the benchmarks is the mean of")
