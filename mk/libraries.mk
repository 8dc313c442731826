# The headers and the MPI libraries. The including Makefile sets STAGE, PROFILE, CARGO_OUT, C_WARNINGS and the
# target cargo-build.
#
# Cargo builds one archive with the entry points of every ABI, and the C compiler links it once per ABI:
# rustc's own export list would hide the MPI_ and PMPI_ aliases. Each ABI's Fortran library is generated C that
# calls its C library, so building it takes no Fortran compiler, and a change to a body does not rebuild it.

ABIS := standard openmpi mpich
ABI_ARCHIVE := $(CARGO_OUT)/libhawser_abi.a
GENERATED := $(CARGO_OUT)/abi
PRIVATE := $(STAGE)/lib/hawser
VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)

LIBRARY_standard := $(STAGE)/lib/libmpi_abi.so.1
LIBRARY_openmpi := $(PRIVATE)/libhawser-openmpi.so
LIBRARY_mpich := $(PRIVATE)/libhawser-mpich.so
FORTRAN_standard := $(STAGE)/lib/libhawser-fortran.so
FORTRAN_openmpi := $(PRIVATE)/libhawser-openmpi-fortran.so
FORTRAN_mpich := $(PRIVATE)/libhawser-mpich-fortran.so
INCLUDE_standard := $(STAGE)/include
INCLUDE_openmpi := $(STAGE)/include/hawser/openmpi
INCLUDE_mpich := $(STAGE)/include/hawser/mpich
ABI_LIBRARIES := $(foreach abi,$(ABIS),$(LIBRARY_$(abi)))
FORTRAN_LIBRARIES := $(foreach abi,$(ABIS),$(FORTRAN_$(abi)))

STUBS_openmpi := $(PRIVATE)/openmpi/libmpi.so.40
STUBS_mpich := $(patsubst %,$(PRIVATE)/mpich/lib%.so.12,mpi mpich)
FORTRAN_STUBS_openmpi := $(patsubst %,$(PRIVATE)/openmpi/libmpi_%.so.40,mpifh usempi usempi_ignore_tkr usempif08)
FORTRAN_STUBS_mpich := $(patsubst %,$(PRIVATE)/mpich/lib%.so.12,mpifort mpichfort)
# Cray's MPICH has the same ABI, under a name for each compiler.
CRAY_COMPILERS := cray intel nvidia aocc amd gnu gnu_91 gnu_103 gnu_110 gnu_112 gnu_123
STUBS_mpich += $(CRAY_COMPILERS:%=$(PRIVATE)/mpich/libmpi_%.so.12)
FORTRAN_STUBS_mpich += $(CRAY_COMPILERS:%=$(PRIVATE)/mpich/libmpifort_%.so.12)
CXX_STUBS_openmpi := $(PRIVATE)/openmpi/libmpi_cxx.so.40
CXX_STUBS_mpich := $(patsubst %,$(PRIVATE)/mpich/lib%.so.12,mpicxx mpichcxx)
STUBS := $(CXX_STUBS_openmpi) $(CXX_STUBS_mpich) $(STUBS_openmpi) $(STUBS_mpich) $(FORTRAN_STUBS_openmpi) $(FORTRAN_STUBS_mpich)
ILP64 := $(PRIVATE)/mpich/libmpi_ilp64.so.4
BOOKMARK := $(PRIVATE)/libhawser-bookmark.so
SELFTEST := $(PRIVATE)/selftest

# A profile finds the caller of the bindings at a fixed distance up the stack, so their frames have fixed sizes.
GLUE_FLAGS := -std=gnu11 $(if $(filter dev,$(PROFILE)),-O0,-O2) $(C_WARNINGS) -Wvla -fPIC -fno-plt -Ifortran
FORTRAN_SOURCES := fortran/callbacks.c fortran/descriptor.c fortran/marshal.c fortran/sections.c

.PHONY: libraries
libraries: $(ABI_LIBRARIES) $(FORTRAN_LIBRARIES) $(STUBS) $(ILP64) $(basename $(ILP64)) $(BOOKMARK) $(SELFTEST) \
	$(STAGE)/lib/libmpi_abi.so $(PRIVATE)/openmpi/libmpi.so $(PRIVATE)/mpich/libmpich.so

# Cargo leaves these alone when nothing has changed, and then nothing below is made again.
$(ABI_ARCHIVE) $(CARGO_OUT)/hawser-gen: cargo-build ;

$(GENERATED)/written: $(CARGO_OUT)/hawser-gen
	$(EMULATOR) $< $(@D)
	touch $@

# Programs copy Open MPI's predefined objects by relocation, so only functions may bind locally.
# The progress thread outlives any dlclose, hence nodelete.
define abi_rules
$(addprefix $(GENERATED)/$(1)/,mpi.h mpi-ext.h mpif.h modules.F90 fortran.c cxx.c ilp64.c c.ld c.map): $(GENERATED)/written ;

libraries: $(addprefix $(INCLUDE_$(1))/,mpi.h mpif.h mpi-ext.h) $(STAGE)/share/hawser/$(1)/modules.F90
$(addprefix $(INCLUDE_$(1))/,mpi.h mpi-ext.h mpif.h): $(INCLUDE_$(1))/%: $(GENERATED)/$(1)/%
	install -D -m 644 $$< $$@
$(STAGE)/share/hawser/$(1)/modules.F90: $(GENERATED)/$(1)/modules.F90
	install -D -m 644 $$< $$@

$(LIBRARY_$(1)): $(addprefix $(GENERATED)/$(1)/,c.ld c.map mpi.h) $(ABI_ARCHIVE) \
		fortran/in_c_library.c fortran/sentinels.h mk/libraries.mk
	mkdir -p $$(@D)
	$(CC) $(GLUE_FLAGS) -I$(GENERATED)/$(1) -shared -o $$@ $$(LDFLAGS) -Wl,-soname,$$(@F) \
		-Wl,--gc-sections,-Bsymbolic-functions,-z,defs,-z,nodelete,-z,relro,-z,now,-z,noexecstack \
		-Wl,--version-script,$(GENERATED)/$(1)/c.map fortran/in_c_library.c $$< $(ABI_ARCHIVE) \
		-Wl,--as-needed -lgcc_s -lutil -lrt -lpthread -lm -ldl

$(FORTRAN_$(1)): $(addprefix $(GENERATED)/$(1)/,fortran.c mpi.h) $(FORTRAN_SOURCES) $(wildcard fortran/*.h) \
		mk/libraries.mk | $(LIBRARY_$(1))
	$(CC) $(GLUE_FLAGS) -I$(GENERATED)/$(1) -shared -o $$@ $$(LDFLAGS) -Wl,-soname,$$(@F),-rpath,'$$$$ORIGIN' \
		-Wl,-z,defs,-z,nodelete,-z,relro,-z,now,-z,noexecstack $$< $(FORTRAN_SOURCES) $(LIBRARY_$(1)) -lpthread

$(STUBS_$(1)): $(LIBRARY_$(1))
$(FORTRAN_STUBS_$(1)): $(FORTRAN_$(1))
endef
$(foreach abi,$(ABIS),$(eval $(call abi_rules,$(abi))))

# A stub defines nothing, so preloading it displaces the peer and still leaves profiling tools ahead of us.
$(STUBS):
	mkdir -p $(@D)
	$(CC) -shared -nostdlib -o $@ $(LDFLAGS) -Wl,-soname,$(@F),-rpath,'$$ORIGIN/..',-z,noexecstack -Wl,--no-as-needed $^

# An empty library, which marks a place in the loader's list. See hawser-sys's loader.rs.
$(BOOKMARK): mk/libraries.mk
	mkdir -p $(@D)
	$(CC) -shared -nostdlib -o $@ $(LDFLAGS) -Wl,-soname,$(@F),-z,noexecstack -x c /dev/null

# The program of `hawser selftest`.
$(SELFTEST): $(wildcard selftest/*) $(addprefix $(GENERATED)/standard/,mpi.h mpi-ext.h) mk/libraries.mk | $(LIBRARY_standard)
	mkdir -p $(@D)
	$(CC) -std=gnu11 -O2 $(C_WARNINGS) -I$(GENERATED)/standard -o $@ $(LDFLAGS) -Wl,-rpath,'$$ORIGIN/..' \
		$(filter %.c,$^) $| -ldl

$(CXX_STUBS_openmpi): $(PRIVATE)/libhawser-openmpi-cxx.so
$(CXX_STUBS_mpich): $(PRIVATE)/libhawser-mpich-cxx.so

# Exceptions pass through these functions.
$(PRIVATE)/libhawser-%-cxx.so: $(GENERATED)/%/cxx.c cxx/%.c cxx/callbacks.c cxx/methods.c cxx/runtime.c cxx/objects.h \
		$(GENERATED)/%/mpi.h mk/libraries.mk | $(PRIVATE)/libhawser-%.so
	$(CC) $(filter-out -fno-plt,$(GLUE_FLAGS)) -fexceptions -fvisibility=hidden -Icxx -I$(<D) -shared -o $@ $(LDFLAGS) \
		-Wl,-soname,$(@F),-rpath,'$$ORIGIN',-z,defs,-z,nodelete,-z,noexecstack $(filter %.c,$^) $| -lpthread -ldl

$(ILP64): $(GENERATED)/mpich/ilp64.c $(FORTRAN_mpich)
	mkdir -p $(@D)
	$(CC) $(GLUE_FLAGS) -I$(<D) -shared -o $@ $(LDFLAGS) -Wl,-soname,$(@F),-rpath,'$$ORIGIN/..' $< $(LIBRARY_mpich)

%/libmpi_ilp64.so: | %/libmpi_ilp64.so.4
	ln -sf $(@F).4 $@
%/libmpi_abi.so: | %/libmpi_abi.so.1
	ln -sf $(@F).1 $@
%/libmpi.so: | %/libmpi.so.40
	ln -sf $(@F).40 $@
%/libmpich.so: | %/libmpich.so.12
	ln -sf $(@F).12 $@

# pkg_config(file, way from its folder to the tree, include folder, library folder, libraries).
# The paths are relative, so the tree can be moved.
define pkg_config
libraries: $(1).pc
$(1).pc: mk/hawser.pc.in mk/libraries.mk Cargo.toml
	mkdir -p $$(@D)
	sed -e 's|@NAME@|$(notdir $(1))|;s|@VERSION@|$(VERSION)|;s|@ROOT@|$(2)|;s|@INCLUDE@|$(3)|;s|@LIB@|$(4)|;s|@LIBS@|$(5)|' \
		$$< >$$@
endef
standard_pc = $(eval $(call pkg_config,$(STAGE)/lib/pkgconfig/$(1),../..,include,lib,$(2) -lmpi_abi))
$(foreach name,hawser mpi mpi-c mpi-cxx,$(call standard_pc,$(name),))
$(foreach name,hawser-fort mpi-fort,$(call standard_pc,$(name),-lhawser-fortran))

# `hawser env` puts an ABI's own folder first, so that `mpi` means the same to pkg-config as to mpicc.
peer_pc = $(eval $(call pkg_config,$(2),$(3),include/hawser/$(1),lib/hawser,$(4) -lhawser-$(1)))
$(foreach abi,openmpi mpich, \
	$(call peer_pc,$(abi),$(STAGE)/lib/pkgconfig/hawser-$(abi),../..,) \
	$(call peer_pc,$(abi),$(STAGE)/lib/pkgconfig/hawser-$(abi)-fort,../..,-lhawser-$(abi)-fortran) \
	$(foreach name,mpi mpi-c mpi-cxx,$(call peer_pc,$(abi),$(PRIVATE)/pkgconfig/$(abi)/$(name),../../../..,)) \
	$(call peer_pc,$(abi),$(PRIVATE)/pkgconfig/$(abi)/mpi-fort,../../../..,-lhawser-$(abi)-fortran))
