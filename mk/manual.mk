# Manual pages and shell completions. The hawser command writes them from its own help.

PAGES := $(STAGE)/share/man/man1
WRITTEN := $(addprefix $(PAGES)/,hawser.1 hawser-selftest.1 mpirun.1 mpicc.1) \
	$(addprefix $(STAGE)/share/bash-completion/completions/,hawser mpirun mpiexec) \
	$(addprefix $(STAGE)/share/zsh/site-functions/,_hawser _mpirun)

.PHONY: manual settings-page
manual: $(WRITTEN) $(addprefix $(PAGES)/,mpiexec.1 mpicxx.1 mpifort.1)

$(WRITTEN): $(STAGE)/bin/hawser
	@mkdir -p $(@D)
	$(EMULATOR) $< manual $(@F) >$@

$(PAGES)/mpiexec.1: | $(PAGES)/mpirun.1
	ln -sf mpirun.1 $@
$(PAGES)/mpicxx.1 $(PAGES)/mpifort.1: | $(PAGES)/mpicc.1
	ln -sf mpicc.1 $@

settings-page: $(STAGE)/bin/hawser
	sed -i -e '/^| variable /e $< manual settings.md' -e '/^| variable /,/^$$/d' docs/settings.md
