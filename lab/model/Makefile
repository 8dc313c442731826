# Builds the model fabric into build/model. lab/model-fabric runs this.

OUT := ../../build/model
REAL := $(realpath $(shell $(CC) -print-file-name=libibverbs.so))
FLAGS := -std=gnu11 -D_GNU_SOURCE -O2 -g -Wall -Wextra -Werror -Wno-psabi -fPIC -pthread -I.
objects = $(patsubst %.c,$(OUT)/%.o,$(wildcard $(1)/*.c))

ifeq ($(REAL),)
$(error the model fabric needs libibverbs-dev)
endif

.DELETE_ON_ERROR:
.SECONDARY:

all: $(addprefix $(OUT)/covers,$(REAL) $(realpath $(COVER))) $(OUT)/model-fabric

$(OUT)/%.o: %.c $(wildcard *.h */*.h) Makefile
	@mkdir -p $(@D)
	$(CC) $(FLAGS) -DREAL_LIBRARY='"$(REAL)"' -c -o $@ $<

# Each real library gets one that has its symbols, at the same path below covers.
$(OUT)/covers/%: /% exports.awk $(call objects,adapter) $(call objects,verbs)
	@mkdir -p $(@D)
	nm -D --defined-only $< | awk -v stubs=$@.stubs.c -f exports.awk >$@.versions
	$(CC) $(FLAGS) -shared -Wl,-soname,libibverbs.so.1,--version-script,$@.versions,-z,nodelete,-Bsymbolic \
		-o $@ $(filter %.o,$^) $@.stubs.c -ldl

$(OUT)/model-fabric: $(call objects,adapter) $(call objects,command)
	$(CC) $(FLAGS) -o $@ $^
