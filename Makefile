# Every target wraps one or two `seld` commands. ARGS adds options to features, train, score, test and bench.
#
#   make features [DATA=dir[:dir...]] [FORMAT=foa|mic|stereo] [MODEL=name] [WITHOUT=video]
#   make train MODEL=mixer [FORMAT=foa|mic|stereo] [STEPS=n | MINUTES=m] [SEED=n] [RUN=dir]
#   make score [MODEL=name] [FORMAT=foa|mic|stereo] [RUN=dir]
#   make gpu-check [PYTHON=python3]

ifeq ($(OS),Windows_NT)
$(error seldkit does not run on Windows itself. Use WSL: run `wsl --install`, then install it there)
endif

PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
CACHE ?= features_cache
BIN := $(VENV)/bin
SELD := $(BIN)/seld
# One thread per worker. A test file stays on one worker, which builds its fixtures once.
PYTEST := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile
READY := $(VENV)/.installed

# A variable's text as one shell word, whatever it holds, and an option that is given only if its variable is set.
quoted = '$(subst ','\'',$(patsubst ~/%,$(HOME)/%,$(firstword $(value $1)))$(call rest,$(value $1)))'
rest = $(subst ^$(firstword $1),,^$1)
option = $(if $(value $2),$1 $(call quoted,$2))

# DATA is one source if that path exists. Otherwise it is several, between colons, or between spaces if it has no colon.
exists = $(shell test -e $(call quoted,$1) && echo yes)
first_source = $(foreach word,$(firstword $(value DATA)),$(call exists,word))
by_colons = $(subst :,' ',$(subst :~/,:$(HOME)/,$(call quoted,DATA)))
by_spaces = $(if $(first_source),$(foreach word,$(value DATA),$(call quoted,word)),$(call quoted,DATA))
sources = $(if $(call exists,DATA),$(call quoted,DATA),$(if $(findstring :,$(value DATA)),$(by_colons),$(by_spaces)))

.PHONY: help install demo demo-av features train score test test-all lint docs bench gpu-check

help:
	@sed -n 's/^#   //p' Makefile; echo 'make install | demo | demo-av | test | test-all | lint | docs | bench'

install: $(READY)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -c constraints.txt -e '.[dev,opencv]'
	@touch $@

demo: $(READY)
	$(SELD) demo data/demo
	$(SELD) features data/demo --cache features_cache/demo --model swift
	$(SELD) train --cache features_cache/demo --model swift --steps 400
	$(SELD) score --model swift --report

demo-av: $(READY)
	$(SELD) demo data/demo-av --video
	$(SELD) features data/demo-av --cache features_cache/demo-av --model swift-av $(call option,--detector-weights,DETECTOR)
	$(SELD) train --cache features_cache/demo-av --model swift-av --steps 400
	$(SELD) score --model swift-av --report

features: $(READY)
	$(if $(value DATA),,$(SELD) demo data/demo)
	$(SELD) features $(if $(value DATA),$(sources),data/demo) --cache $(call quoted,CACHE) $(call option,--format,FORMAT) $(call option,--model,MODEL) $(call option,--without,WITHOUT) $(call option,--detector-weights,DETECTOR) $(ARGS)

train: $(READY)
	$(if $(value MODEL),,$(error Name a model, as in: make train MODEL=mixer))
	$(SELD) train --model $(call quoted,MODEL) --cache $(call quoted,CACHE) $(call option,--format,FORMAT) $(call option,--steps,STEPS) $(call option,--minutes,MINUTES) $(call option,--seed,SEED) $(call option,--out,RUN) $(ARGS)

score: $(READY)
	$(SELD) score --report $(call option,--run,RUN) $(call option,--model,MODEL) $(call option,--format,FORMAT) $(ARGS)

test: $(READY)
	$(PYTEST) -m 'not slow' $(ARGS)

test-all: $(READY)
	$(PYTEST) $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python docs/generate_reference.py --check
	$(BIN)/python docs/check_links.py

docs: $(READY)
	$(BIN)/python docs/generate_reference.py

bench: $(READY)
	$(BIN)/python benchmarks/run.py $(ARGS)

# With PYTHON on the command line, that interpreter runs the checkout, and nothing is installed.
uninstalled := $(findstring command,$(origin PYTHON))
gpu-check: $(if $(uninstalled),,$(READY))
	PYTHONPATH="$(CURDIR)/cli:$(CURDIR)/pipeline:$(CURDIR)/trainer$${PYTHONPATH:+:$$PYTHONPATH}" \
		$(if $(uninstalled),$(PYTHON),$(BIN)/python) benchmarks/gpu_check.py $(ARGS)
