# The headers and the MPI libraries. The including Makefile sets STAGE, CARGO_OUT and the target cargo-build.
#
# Cargo builds one archive with the entry points of every ABI, and the C compiler links it once per ABI:
# rustc's own export list would hide the MPI_ and PMPI_ aliases.

ABIS := standard openmpi mpich
ABI_ARCHIVE := $(CARGO_OUT)/libhawser_abi.a
GENERATED := $(CARGO_OUT)/abi
PRIVATE := $(STAGE)/lib/hawser

LIBRARY_standard := $(STAGE)/lib/libmpi_abi.so.1
LIBRARY_openmpi := $(PRIVATE)/libhawser-openmpi.so
LIBRARY_mpich := $(PRIVATE)/libhawser-mpich.so
INCLUDE_standard := $(STAGE)/include
INCLUDE_openmpi := $(STAGE)/include/hawser/openmpi
INCLUDE_mpich := $(STAGE)/include/hawser/mpich
ABI_LIBRARIES := $(foreach abi,$(ABIS),$(LIBRARY_$(abi)))

STUBS_openmpi := $(PRIVATE)/openmpi/libmpi.so.40
STUBS_mpich := $(addprefix $(PRIVATE)/mpich/,libmpi.so.12 libmpich.so.12 libmpicxx.so.12 libmpichcxx.so.12)
STUBS := $(STUBS_openmpi) $(STUBS_mpich)

.PHONY: libraries
libraries: $(ABI_LIBRARIES) $(STUBS) $(STAGE)/lib/libmpi_abi.so $(PRIVATE)/openmpi/libmpi.so $(PRIVATE)/mpich/libmpich.so

# Cargo leaves these alone when nothing has changed, and then nothing below is made again.
$(ABI_ARCHIVE) $(CARGO_OUT)/hawser-gen: cargo-build ;

$(GENERATED)/written: $(CARGO_OUT)/hawser-gen
	$< $(@D)
	touch $@

# Programs copy Open MPI's predefined objects by relocation, so only functions may bind locally.
# The service thread outlives any dlclose, hence nodelete.
define abi_rules
$(addprefix $(GENERATED)/$(1)/,mpi.h c.ld c.map): $(GENERATED)/written ;

libraries: $(INCLUDE_$(1))/mpi.h
$(INCLUDE_$(1))/mpi.h: $(GENERATED)/$(1)/mpi.h
	install -D -m 644 $$< $$@

$(LIBRARY_$(1)): $(GENERATED)/$(1)/c.ld $(GENERATED)/$(1)/c.map $(ABI_ARCHIVE) mk/libraries.mk
	mkdir -p $$(@D)
	$(CC) -shared -o $$@ $$(LDFLAGS) -Wl,-soname,$$(@F) \
		-Wl,--gc-sections,-Bsymbolic-functions,-z,defs,-z,nodelete,-z,relro,-z,now,-z,noexecstack \
		-Wl,--version-script,$(GENERATED)/$(1)/c.map $$< $(ABI_ARCHIVE) \
		-Wl,--as-needed -lgcc_s -lutil -lrt -lpthread -lm -ldl

$(STUBS_$(1)): $(LIBRARY_$(1))
endef
$(foreach abi,$(ABIS),$(eval $(call abi_rules,$(abi))))

# A stub defines nothing, so preloading it displaces the peer and still leaves profiling tools ahead of us.
$(STUBS):
	mkdir -p $(@D)
	$(CC) -shared -nostdlib -o $@ $(LDFLAGS) -Wl,-soname,$(@F),-rpath,'$$ORIGIN/..',-z,noexecstack -Wl,--no-as-needed $^

%/libmpi_abi.so: | %/libmpi_abi.so.1
	ln -sf $(@F).1 $@
%/libmpi.so: | %/libmpi.so.40
	ln -sf $(@F).40 $@
%/libmpich.so: | %/libmpich.so.12
	ln -sf $(@F).12 $@
