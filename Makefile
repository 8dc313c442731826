# make                      stage a complete tree in build/prefix (PROFILE=dev builds faster)
# make run                  build, and run an example job on this machine
# make test                 install what the tests need, check the sources, and run every test
# make install PREFIX=DIR   copy the tree to DIR, from where it can be moved anywhere
# make dist [ARCH=aarch64]  make the packages in build/dist, for glibc 2.17; needs micromamba
# make check-dist           install each package outside the checkout, and run programs on it
# make conformance          run the suites of MPICH and mpi4py whole, rsmpi's examples, more applications; needs micromamba
# make faults               measure the stalls that link faults cause; needs root
# make deaths               kill ranks and hosts: 100,000 simulated schedules, and jobs between namespaces; needs root
# make scale                time the collectives' plans on a model of 1,000 hosts
# make iwarp                cut a rail under a job on Soft-iWARP; needs root
# make model                run the C tests, LAMMPS and link faults on every profile of the model fabric; needs root
# make libfabric            run the same over the system's libfabric and conda-forge's; needs root and micromamba
# make browser              load the profile's page in Chromium, and its trace in Perfetto
# make bench                time Hawser against its peers, and count what it sends between hosts

PROFILE ?= release
PREFIX ?= /usr/local
CARGO ?= cargo
# What runs the programs that are built, if they are for another processor.
EMULATOR :=

STAGE := build/prefix
CARGO_OUT := $(or $(CARGO_TARGET_DIR),target)/$(addsuffix /,$(CARGO_BUILD_TARGET))$(if $(filter dev,$(PROFILE)),debug,$(PROFILE))
C_WARNINGS := -Wall -Wextra -Werror
GUARD := $(STAGE)/lib/hawser/libhawser-guard.so
LINK_CHECK := $(STAGE)/lib/hawser/link-check-standard
SKIPPED := build/tests/skipped
RUFF := build/ruff/bin/ruff

.PHONY: all launcher cargo-build libraries run install test test-packages lint conformance faults deaths scale iwarp model libfabric browser bench clean FORCE
.DELETE_ON_ERROR:

all: launcher libraries manual

-include mk/libraries.mk
include mk/manual.mk mk/dist.mk

# What one profile staged can be newer than another's output, so a change of profile stages it again.
$(STAGE)/bin/hawser $(ABI_LIBRARIES) $(FORTRAN_LIBRARIES): $(dir $(STAGE))profile

$(dir $(STAGE))profile: FORCE
	@mkdir -p $(@D) && echo $(PROFILE) | cmp -s - $@ || echo $(PROFILE) >$@

launcher: $(STAGE)/bin/hawser $(GUARD) $(LINK_CHECK)

# One call, so that the crates which these share are built once.
cargo-build:
	$(CARGO) build --locked --profile $(PROFILE) -p hawser-abi -p hawser-cli -p hawser-gen

$(CARGO_OUT)/hawser: cargo-build ;

# lib/hawser/standard goes on the ranks' library path in place of lib, which may hold anything.
$(STAGE)/bin/hawser: $(CARGO_OUT)/hawser
	install -D $< $@
	for name in mpirun mpiexec orterun ompi_info mpicc mpicxx mpic++ mpiCC mpifort mpif90 mpif77; do ln -sf hawser $(@D)/$$name; done
	mkdir -p $(STAGE)/lib/hawser/standard
	ln -sf ../../bin/hawser $(STAGE)/lib/hawser/hawserd
	ln -sf ../../libmpi_abi.so.1 $(STAGE)/lib/hawser/standard/

# The guard's dlopen relies on -O2 for its tail call, so CFLAGS has no say.
$(GUARD): $(wildcard guard/*) fortran/sentinels.h
	mkdir -p $(@D)
	$(CC) -std=gnu11 -O2 $(C_WARNINGS) -fPIC -shared -o $@ $(filter %.c,$^) $(LDFLAGS) -ldl

# The name gives the ABI. It has no .so, or CMake would take it for a library to link.
$(LINK_CHECK): linker/link_check.c
	mkdir -p $(@D)
	$(CC) -std=gnu11 -O2 $(C_WARNINGS) -fPIC -shared -o $@ $< $(LDFLAGS) -ldl
	for abi in openmpi mpich; do cp $@ $(@D)/link-check-$$abi; done

run: all
	$(STAGE)/bin/mpicc -O2 $(C_WARNINGS) -o build/pi examples/pi.c
	$(STAGE)/bin/mpirun -n 4 --oversubscribe build/pi

# Files are replaced, not overwritten, so that running jobs keep the ones that they have mapped.
install: all
	prefix="$(DESTDIR)$(patsubst ~/%,$(HOME)/%,$(PREFIX))" && mkdir -p "$$prefix" && \
		cp -RP --remove-destination $(STAGE)/. "$$prefix"

test-packages:
	scripts/install-packages scripts/test-packages.txt
	scripts/fetch-reference-header build/reference

$(RUFF):
	python3 -m venv $(dir $(@D))
	$(@D)/pip install --quiet --disable-pip-version-check ruff==0.17.8

lint: $(RUFF)
	$(RUFF) check --no-cache conformance
	$(RUFF) format --no-cache --check conformance
	$(CARGO) fmt --all --check
	$(CARGO) clippy --locked --workspace --all-targets -- -D warnings
	find . \( -name target -o -name build -o -name .git \) -prune -o -type f \
		-exec awk '/^#!.*[ \/](ba)?sh/ { print FILENAME } { nextfile }' {} + | xargs shellcheck

# The arguments choose among MPICH's tests and among mpi4py's. What was built for other headers goes first.
define conformance
	conformance/fetch
	rm -rf build/conformance build/suites/mpi4py-standard
	$(CARGO) run --locked -p hawser-conformance -- $(1)
	conformance/mpi4py $(2)
endef

test: test-packages all lint
	rm -f $(SKIPPED)
	$(CARGO) test --locked --workspace --no-fail-fast
	$(call conformance,--every 25,any shm 2 test_p2p_obj test_p2p_buf_part test_cco_obj test_rma_nb test_io test_dynproc)
	@if [ -s $(SKIPPED) ]; then echo 'These tests could not run on this machine:'; sort -u $(SKIPPED); fi

conformance: test-packages all
	$(call conformance,,)
	HAWSER_FAULT_TOLERANCE=1 conformance/mpi4py openmpi tcp 3 test_ulfm
	$(CARGO) run --locked -p hawser-conformance -- --check
	HAWSER_CHECK=1 conformance/mpi4py openmpi shm 2
	conformance/rsmpi
	conformance/applications
	HAWSER_CHECK=1 conformance/applications
	$(CARGO) test --locked -p hawser-conformance --test cut_links -- --ignored --nocapture --test-threads 1
	conformance/fenics
	$(CARGO) test --locked -p hawser-tests --test exports --test fortran -- --ignored

faults: test-packages all
	$(CARGO) test --locked -p hawser-tests --test link_faults -- --nocapture --test-threads 1 outage
	lab/faults
	lab/diagnoses

deaths: test-packages all
	SEEDS=0..100000 $(CARGO) test --locked -p hawser-core --test cluster deaths::
	$(CARGO) test --locked -p hawser-tests --test survival --test restarts -- --ignored --nocapture --test-threads 1

scale:
	$(CARGO) test --locked --release -p hawser-proto --lib -- --ignored plan::

iwarp: test-packages all
	$(CARGO) test --locked -p hawser-tests --test lab -- --ignored iwarp

model: test-packages all
	$(CARGO) test --locked -p hawser-tests --test profiles --test datagrams -- --include-ignored --nocapture --test-threads 1

libfabric: test-packages all
	$(CARGO) test --locked -p hawser-tests --test libfabric -- --include-ignored --nocapture
	TEST_LIBFABRIC=$$(scripts/fetch-libfabric) $(CARGO) test --locked -p hawser-tests --test libfabric -- --include-ignored --nocapture

browser: test-packages all
	scripts/install-packages scripts/browser-packages.txt
	python3 -m venv build/browser
	build/browser/bin/pip install --quiet --disable-pip-version-check playwright==1.55.0 viztracer==1.1.1
	$(CARGO) test --locked -p hawser-tests --test report -- --ignored

bench: all
	bench/run

clean:
	rm -rf build
	$(CARGO) clean
