"""The figures on which the choice of a sampler turns, each with its reason.

None of them bears on whether the draws are right. Work is in the counted operations of `graph.evaluate.work`.
"""

# The rows of a density

FEWEST_ROWS_ARRANGED = 400
"""A shorter sum takes about a microsecond, and its shapes are better left free of the data."""
FEWEST_ROWS_VECTORISED = 128
"""A shorter array gains less from vectorised functions, and from going column by column, than they take to compile."""
MOST_COLUMNS_UNROLLED = 8
"""Each column of a softmax or a mixture that is written out adds to the time of compiling."""
MOST_ROWS_LEFT = 0.6
"""Equal rows are merged if no more than this share is left. Merged rows have weights, which cost a little."""
GATHER_WORK = 12
"""Of one row of a gather and of the scatter in its gradient: nearly as much as a row of a logistic likelihood."""
MOST_WORK_ON_A_GRID = 0.8
"""Rows go on a grid if that leaves this share of the counted work, empty cells included. The count is rough."""

# Discrete sites

FEW_STATES = 16
"""Scoring this many values always costs less than a slice, and so few states of a tied set are always drawn jointly."""
MOST_JOINT_STATES = 4096
"""Beyond this, tied discrete elements go one at a time, however cheap their density."""
CHEAP_ENUMERATION = 3e5
"""The work up to which more values than `FEW_STATES` are still scored, for a vector or a tied set."""
MOST_ENUMERATION_WORK = 5e7
"""The same for a lone scalar. It is larger, since a change point often has modes that a slice would not cross."""
MOST_COLOURS = 8
"""Each colour is one more pass over the data, so with more the elements go one at a time. A map needs about five."""
LONGEST_TRELLIS = 100
"""A unit with more discrete unknowns is not summed out: each is a pass over the model, and a step of every gradient."""
MOST_MOVES = 3e6
"""Nor are units with more moves between states in all, which take about two seconds to list."""
WIDEST_TRELLIS = 2000
"""Nor is a unit with more moves at one step. Elements that every row reads, as switches are, soon pass it."""
MOST_PATHS = 256
"""Up to this many, a unit's paths may be scored side by side, which needs no loop."""
LARGEST_SUMMED_MIXTURE = 25
"""A mixture of continuous data with more parameters keeps its labels. No one shape fits components that empty."""
MOST_FITTED_CHANCES = 4
"""With more probabilities of events that are summed out, a fitted proposal sticks in their tails, and gradients win."""
SPARE_COUNTS = 25
"""A sum over a count with no bound goes this far beyond twice the largest datum. Past it, the count is held."""
COSTLY_SUM = 40.0
"""A sum that takes this many times the work of its terms is left to the race. It replaces slices of ten evaluations."""
SUM_AGAINST_EXACT_DRAWS = 0.5
"""The same where it replaces conjugate draws, which take one pass. Only merged units make a sum so cheap."""
FEW_ROUNDS = 6
"""Counts under a constraint move in rounds of directions. So few are all made in each sweep, as for a 3 by 3 table."""
MOVES_A_DIMENSION = 2.0
"""Of more rounds, a sweep makes enough for this many directions to each degree of freedom, since they overlap."""
UNEVEN_REACH = 3.0
"""A direction that reaches this much farther than most gets more turns: others would need ten moves to match one."""

# Gaussian blocks

LARGEST_SHARED_SITE = 30
"""Among crossed factors, a site up to this size is drawn with each of them, at the cost of a dense core so large."""
MOST_HYPERPARAMETERS = 8
"""Sites are summed out only for so few scalars, since each evaluation of the marginal may need a factorisation."""
LARGEST_ROTATED_TO_SUM_OUT = 25
"""A larger block with a diagonal precision is so cheap to draw that summing it out would treble the sweep."""
CHEAP_TRUNCATED_MARGINAL = 2e5
"""Below this work, warm-up finds a block's place sooner than its truncated masses compile for a search of the mode."""
CHEAP_MARGINAL = 2e4
"""The work below which one scale takes a slice, with its five or six evaluations, and not Metropolis, with two."""
LONG_CHAIN = 25
"""A longer Gaussian chain under another likelihood gets Gaussian stand-ins; a shorter one fits a block."""
MOST_PARAMETERS_OF_STATES = 16
"""States pin their parameters down so tightly that Metropolis on this many without them still beats exact draws."""
SATURATED = 0.8
"""Columns for each row of a regression. With more, an exact draw of the noise needs ten sweeps for an effective one."""
LARGEST_CORE_OF_STAND_INS = 500
"""A larger dense factorisation in each sweep costs more than the gradients that it saves."""

# Independent elements

MANY_ELEMENTS = 25
"""More independent elements than this are quicker in parallel than in a block with their neighbours."""
MANY_MOVED_ELEMENTS = 12
"""The same where another step moves their conditional, so that a fitted block would be accepted less."""
FEWEST_POOLED_ELEMENTS = 6
"""The same under a hyperprior: a slice follows a moving scale, and a tuned block does not."""
COSTLY_ELEMENT = 80
"""The work of one element's density past which two Metropolis evaluations beat the ten of a parallel slice."""
FEWEST_EFFECTS_TO_MOVE = 4
"""Fewer effects do not pin their neighbours down enough to pay for a joint move."""
MOST_RIDGES = 4
"""Each predictor that is constant within groups adds a slice to the sweep, so only the first few get one."""

# Blocks of continuous sites

LARGEST_FITTED_BLOCK = 80
"""An independent proposal from a fitted distribution is accepted too rarely in more dimensions; HMC takes over."""
LARGEST_MOVED_BLOCK = 25
"""The same where other steps move the block's conditional away from the fit."""
LARGEST_SHIFTED_BLOCK = 25
"""Up to this size, a block whose conditional leaps with a discrete site takes slices. Beyond it they cost too much."""
LARGEST_ROUGH_BLOCK = 25
"""Where gradients mislead, Metropolis on a block up to this size follows the slices, to move along correlations."""
LARGEST_DENSE_METRIC = 150
"""A larger covariance cannot be learnt in one warm-up, and its product would cost more than most gradients."""

# Effects that follow their hyperparameters

FEWEST_WHITENED = 6
"""Fewer effects with no exact step fit in a block with their neighbours, which compiles sooner."""
LARGEST_HEAD = 100
"""So many coordinates are whitened together. A factorisation and its gradient then take a fifth of a millisecond."""
FEWEST_GROUPS = 15
"""So many are whitened one by one. Fewer leave their scale so uncertain that ties to other sites make a funnel."""
LARGEST_GROUP = 200
"""Of effects that a matrix ties together, as a Gaussian process does. Each member takes a gradient to fit."""
LARGEST_LEADER = 12
"""Effects follow the hyperparameters up to this size. Larger ones are local scales, each for one effect."""
LARGEST_SHEAR = 300_000
"""The entries of the matrix by which large sites follow the small ones. Each chain has a copy."""
WORK_TO_CARRY = 4.0
"""Where a density takes this many times the work of its part that reads the effects, gradients keep to that part."""
FIRST_SCALE = 0.3
"""The guess at a hyperparameter's spread, on its log scale, for the first window of warm-up."""

# The search for modes

SEARCH_WORK = 2e8
"""Of its first round: about a tenth of a second, which is less than its gradient takes to compile."""
SEARCH_SHARE = 0.05
"""For a long fit, that round may take this share of the work that its sweeps are expected to."""
SEARCH_OVERRUN = 20.0
"""All rounds together may take this many times as much. They do so only where the climbs end in many places."""
OVERRUN_WITHOUT_A_PEAK = 2.0
"""Among many unknowns, they stop at this many times while the highest climb has not reached a peak. It seldom does."""
MORE_FOR_FEW_UNKNOWNS = 4.0
"""And this many times more again. Among few unknowns such ends are real modes, and a fit without them would fail."""
MOST_SEARCH_ROUNDS = 5
"""If the best mode has not been found twice by then, the modes are too many to find."""
AGREEING_CLIMBS = 0.9
"""If this share of the first climbs meet, and the scans find nothing else, one round is enough."""
NEGLIGIBLE_LOG_MASS = 9.0
"""A mode that is this much lighter than the heaviest would get one draw in 8,000, and is dropped."""
DOUBTFUL_LOG_MASS = 20.0
"""The same before the weights are refined, and where they cannot be."""
MOST_MODES = 32
"""More usually come from independent parts that multiply, and no table of them would be complete."""
MOST_COMPONENTS_TO_SEARCH = 8
"""A larger mixture has too many local modes to list, and its spare components carry the chains between them."""
NOTABLE_SHARE = 0.02
"""A lighter mode gets no chain of its own, and may have no draws by chance."""
NOTABLE_ROUGH_SHARE = 0.1
"""A mode that only a normal approximation has weighed must seem this heavy before its lack of draws is a problem."""
LAG = 15.0
"""A chain lags if its log likelihood and its log mass are this far behind, and `LAG_BY_CHANCE` more."""
LAG_BY_CHANCE = 4.0
"""Times the root of the number of unknowns: about six standard deviations of the log density among sound draws."""

# The tails of a block under a fitted proposal

TAIL_TEST_WORK = 5e4
"""Of the slices in a sweep of warm-up. In all it comes to a twentieth of `COMPILE_WORK`."""
FAR_OUT = 7.0
"""In fitted sds of a coordinate. Even a tail that is exponential seldom takes a chain so far in one warm-up."""
START_OF_TAIL = 3.0
"""In the same units. Nearer in, a heavy weight comes from a bent ridge, which slices would not follow."""
HEAVY_LOG_WEIGHT = 3.0
"""A chain was in a tail where the proposal goes twenty times too seldom. Mere skewness mostly stays below this."""
POOR_FIT = 0.25
"""A proposal that is accepted less often may be so wide that no tail shows against it."""
POOR_FIT_OF_A_PRODUCT = 0.6
"""The same for a block with a product of sites, where any misfit is likely to be the tail that its slice follows."""
LARGEST_WEIGHED_BLOCK = 12
"""In more dimensions the error of the fit alone makes weights heavy and acceptance rare, so only `FAR_OUT` counts."""
TAIL_WORK = 2e5
"""Of the slices in a sweep, once they are needed. It gives every direction of a small model its turn."""
FEWEST_TAIL_SLICES = 0.2
"""In a sweep, however costly the density. They take as much work as one Metropolis try."""
SPARE_SLICES = 0.02
"""In a sweep, where the test was passed. They add a tenth to one try, and keep a way into a tail that it missed."""
FEWEST_LATENT_ELEMENTS = 10
"""With fewer, the rows hold a product's factors little more firmly than their priors do."""
MOST_PARTS_OF_PRODUCTS = 30
"""Each pair of columns may shear, and takes a few evaluations of the predictor to test."""
MOST_MOVES_OF_PRODUCTS = 6
"""In one sweep. Each reads all the latent elements several times."""
MOST_PRODUCTS = 3
"""Each product of sites adds to the compiled loop, and a model with more has them in a sum that few slices follow."""
VERY_FAR_OUT = 12.0
"""One draw in a thousand that lies so many fitted sds out adds a seventh to the variance."""
TOLERATED_KURTOSIS = 30.0
"""After such a draw, the ESS grows with any kurtosis beyond this, which keeps the error of an sd below a tenth."""
MOST_ESS_FOR_TAILS = 10.0
"""But to no more than this multiple of what was asked for, and within `COMPILE_WORK`: the sd may be infinite."""

# Warm-up

SHORTEST_WARMUP = 100
"""With fewer sweeps, the first windows hold too few draws to learn from."""
WARMUP_SHARE_OF_MANY = 0.3
"""Many chains pool what they learn, so their first round is this much of what a few chains need."""
LONGEST_WARMUP = 13_000
"""Of one plan. Chains that have not settled by then would hardly reach an ESS of 1,000 within `MOST_SWEEPS`."""
WARMUP_FOR_FEW_DRAWS = 2000
"""With `draws=`, warm-up is at most twice as long as sampling, but may always take this many sweeps."""
SETTLED_ESS_A_CHAIN = 8
"""Each half chain then has four effective draws, about the fewest at which the ESS is more than a bound."""
LAST_SETTLED_ESS = 4
"""The same at the end of the longest warm-up, where a plan that could just finish within `MOST_SWEEPS` has 5."""
CAUTION_IN_WARMUP = 50.0
"""Warm-up suspects a memory of the starts this much sooner than the fit does, so that what it lets pass stays sound."""

# The race. A plan's cost is its work for each effective draw.

SLOW_MIXING = 5.0
"""A plan with fewer sweeps for an effective draw is never challenged, since no sampler needs much less than one."""
VERY_SLOW_MIXING = 40.0
"""Whitened effects need fewer, unless whitening has failed. Only then could a step for each site be quicker."""
COMPILE_WORK = 2e9
"""About a second of sampling. A run with less work ahead of it would end before another plan was compiled."""
CRAWLING = 100.0
"""With more sweeps for an effective draw, a plan is challenged however cheap it is, since it may be missing a tail."""
PATIENT_ROUNDS = 4
"""A plan may take this many times its first round to settle before it is challenged: it may have started far off."""
PATIENT_WORK = 2e8
"""But no more work than this in a chain, which for four chains is nearly half of `COMPILE_WORK`."""
LEAST_SWEEPS_A_DRAW = 2.0
"""A challenger is not compiled unless it would win with so few sweeps, since they seldom do better."""
MOST_ENTRANTS = 3
"""Each plan in a race is compiled and warmed up. One that must take over because draws underflow is not counted."""
UNSETTLED_ALLOWANCE = 4.0
"""An unsettled cost is a bound that grows with each round. It counts as what two more rounds could make of it."""
COST_TO_RECONSIDER = 2.0
"""The draws must show a plan to cost this many times what was thought. Less is the noise of a short warm-up."""
ADVANTAGE_TO_CHANGE = 2.0
"""Warm chains are given up, for another plan or other hardware, only for an estimate that is this much better."""
GUESSED_SWEEPS_A_DRAW = 4.0
"""For the choice of hardware before warm-up. It is typical of a plan with mostly exact steps."""

# Stopping

DEFAULT_ESS = 1000.0
"""It puts the Monte Carlo error of a mean at about 3% of the posterior's sd."""
GUESSED_ESS_A_DRAW = 0.625
"""The draws are first judged when they would be enough at this rate, which plans of exact steps mostly reach."""
FEWEST_DRAWS = 200
"""Of each chain at that time. In shorter ones, chance alone often puts R-hat above 1.01."""
FEWEST_DRAWS_OF_MANY = 10
"""The same for many chains, whose diagnostics compare chains and need only enough draws to show a drift."""
SPARE_DRAWS = 1.25
"""A run is extended, and burn-in is dropped, by this much more than seems needed, so that once is mostly enough."""
MOST_GROWTH = 4
"""Between two judgements. A small ESS is too uncertain to plan further ahead on."""
LEAST_GROWTH = 1.12
"""Where sweeps cost more than judging their draws, a run grows by smaller steps, down to this."""
WORK_TO_JUDGE = 250.0
"""Of one draw of one scalar."""
SCALARS_A_JUDGEMENT = 50
"""What a judgement costs besides, in scalars."""
MOST_SWEEPS = 200_000
"""Of a chain, for each 1,000 of ESS that is asked for. Past 800 sweeps a draw, the model is better written anew."""
MANY_CHAINS_SHARE_AS = 16
"""Many chains have the sweeps of this many in all, so that a failing run does not take longer the wider it is."""
HOPELESS_R_HAT = 1.2
"""Chains that are further apart after `HOPELESS_AFTER` sweeps are in separate modes, or the posterior is improper."""
HOPELESS_AFTER = 10_000
"""A plan that could finish within `MOST_SWEEPS` has 50 effective draws by then, and so a far smaller R-hat."""

# Refits

REFIT_DRAWS_AN_EFFECTIVE_ONE = 2.5
"""The draws that a refit stores for each of its ESS. Most plans need fewer, so most replicates pass at once."""
REFIT_THINNINGS = (1, 3, 10, 40)
"""Replicates that fail draw again, thinned by the next of these. Each is a few times the last, so little is wasted."""
REFIT_R_HAT = 1.05
"""Two short chains would pass 1.01 too seldom, and errors of this size average out over the replicates."""
REFIT_PILOTS = 8
"""So many replicates run a race, or the search for frozen sites, for the rest: enough that no one data set decides."""
REFIT_WORK_FOR_A_GPU = 4e10
"""About 20 seconds on a core, which repays compiling for a GPU."""

# Hardware. These are the middle figures of 25 models on a Xeon and an H100, and most lie within a factor of three.
# `python -m benchmarks.gpu --defaults` checks the choices that follow from them.

CORE_WORK_A_SECOND = 2e9
GPU_WORK_A_SECOND = 1e12
GRAPHICS_CARD_WORK_A_SECOND = 5e10
"""Not measured. Most such cards have a 64th of their speed in float64."""
GPU_SECONDS_AN_OPERATION = 1e-7
"""Of those that run one after another. A kernel takes about 2 µs, and XLA fuses about twenty operations into one."""
GPU_SECONDS_TO_COMPILE, GPU_SECONDS_TO_COMPILE_AN_OPERATION = 0.5, 7e-4
"""Beyond what compiling for a CPU takes."""
GPU_SECONDS_A_SWEEP, GPU_SECONDS_A_PLAN = 2e-4, 5.0
"""For the race: what a sweep takes however little work it has, and what deriving and compiling a large plan takes."""
