# mpi.h and the MPI libraries. The including Makefile sets STAGE, PROFILE and CARGO_OUT.
#
# Cargo builds one archive with the entry points of every ABI, and the C compiler links it once per ABI:
# rustc's own export list would hide the MPI_ and PMPI_ aliases.

CARGO ?= cargo

ABI_ARCHIVE := $(CARGO_OUT)/libhawser_abi.a
ABI_GENERATED := $(CARGO_OUT)/abi
ABI_STANDARD := $(STAGE)/lib/libmpi_abi.so.1
ABI_OPENMPI := $(STAGE)/lib/hawser/libhawser-openmpi.so
ABI_OPENMPI_STUB := $(STAGE)/lib/hawser/openmpi/libmpi.so.40

# Programs copy Open MPI's predefined objects by relocation, so only functions may bind locally.
# The service thread outlives any dlclose, hence nodelete.
abi_link = mkdir -p $(@D) && $(CC) -shared -o $@ $(LDFLAGS) -Wl,-soname,$(@F) \
	-Wl,--gc-sections,-Bsymbolic-functions,-z,defs,-z,nodelete,-z,relro,-z,now,-z,noexecstack \
	-Wl,--version-script,$(ABI_GENERATED)/$(1).map $(ABI_GENERATED)/$(1).ld $(ABI_ARCHIVE) \
	-Wl,--as-needed -lgcc_s -lutil -lrt -lpthread -lm -ldl

.PHONY: libraries abi-cargo
libraries: $(STAGE)/include/mpi.h $(ABI_STANDARD) $(ABI_OPENMPI_STUB)

abi-cargo:
	$(CARGO) build --locked --profile $(PROFILE) -p hawser-abi -p hawser-gen

# Cargo leaves these alone when nothing has changed, and then nothing below is made again.
$(ABI_ARCHIVE) $(CARGO_OUT)/hawser-gen: abi-cargo ;

$(ABI_GENERATED)/mpi.h: $(CARGO_OUT)/hawser-gen
	$< $(@D)

$(STAGE)/include/mpi.h: $(ABI_GENERATED)/mpi.h
	install -D -m 644 $< $@

$(ABI_STANDARD): $(ABI_ARCHIVE) $(ABI_GENERATED)/mpi.h mk/libraries.mk
	$(call abi_link,standard)
	ln -sf $(@F) $(@D)/libmpi_abi.so

$(ABI_OPENMPI): $(ABI_ARCHIVE) $(ABI_GENERATED)/mpi.h mk/libraries.mk
	$(call abi_link,openmpi)

# The stub defines nothing, so preloading it displaces Open MPI and still leaves profiling tools ahead of us.
$(ABI_OPENMPI_STUB): $(ABI_OPENMPI)
	mkdir -p $(@D)
	$(CC) -shared -nostdlib -o $@ $(LDFLAGS) -Wl,-soname,$(@F),-rpath,'$$ORIGIN/..',-z,noexecstack -Wl,--no-as-needed $<
	ln -sf $(@F) $(@D)/libmpi.so
