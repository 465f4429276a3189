/* dx/dt = (u + weather - x) / 10 as a co-simulation FMU, with one Euler step for each call.
 *
 * FMI is 2 or 3. Its reset keeps all state. As C++ it keeps every instance in one unique symbol.
 */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { U, X, FIXED_STEP, TOLERANCE, SWITCH, NOISE, PROCESS, TIME, SIZE };
enum { OK = 0, ERROR = 3 };
static const double SUMMER = 15552000; /* The weather is 25 from day 180 on, and 0 before. */

#ifdef __cplusplus
inline double *memory() {
    static double shared[SIZE];
    return shared;
}
#define release(v)
extern "C" {
#else
#define memory() malloc(SIZE * sizeof(double))
#define release(v) free(v)
#endif

static void *make(void) { return memset(memory(), 0, SIZE * sizeof(double)); }

static int set_up(double *v, double tolerance, double start) {
    v[TOLERANCE] = tolerance;
    v[TIME] = start;
    v[PROCESS] = getpid();
    return OK;
}

static int step(double *v, double time, double span) {
    if (time < v[TIME] - 1e-6 || time > v[TIME] + 1e-6) return ERROR;
    v[TIME] += span;
    if (v[FIXED_STEP]) span = v[FIXED_STEP];
    v[X] += span * (v[U] + (time >= SUMMER ? 25 : 0) + v[NOISE] * v[PROCESS] - v[X]) / 10;
    return OK;
}

static int get(const double *v, const unsigned *references, size_t count, double *values) {
    for (size_t i = 0; i < count; i++) values[i] = v[references[i]];
    return OK;
}

static int set(double *v, const unsigned *references, size_t count, const double *values) {
    for (size_t i = 0; i < count; i++) v[references[i]] = values[i];
    return OK;
}

#if FMI == 2
void *fmi2Instantiate(void) { return make(); }
void fmi2FreeInstance(void *v) { release(v); }
int fmi2SetupExperiment(double *v, int has_tolerance, double tolerance, double start) {
    return set_up(v, tolerance, start);
}
int fmi2GetReal(double *v, unsigned *r, size_t n, double *values) { return get(v, r, n, values); }
int fmi2SetReal(double *v, unsigned *r, size_t n, double *values) { return set(v, r, n, values); }
int fmi2SetBoolean(double *v, unsigned *r, size_t n, int *values) {
    v[SWITCH] = values[0];
    return OK;
}
int fmi2DoStep(double *v, double time, double span) { return step(v, time, span); }
#else
static int is_configuring;
void *fmi3InstantiateCoSimulation(void) { return make(); }
void fmi3FreeInstance(void *v) { release(v); }
int fmi3EnterConfigurationMode(void) { return !(is_configuring = 1); }
int fmi3ExitConfigurationMode(void) { return is_configuring = 0; }
int fmi3EnterInitializationMode(double *v, char has_tolerance, double tolerance, double start) {
    return set_up(v, tolerance, start);
}
int fmi3GetFloat64(double *v, unsigned *r, size_t n, double *values) { return get(v, r, n, values); }
int fmi3SetFloat64(double *v, unsigned *r, size_t n, double *values) { return set(v, r, n, values); }
int fmi3SetUInt8(double *v, unsigned *r, size_t n, unsigned char *values) {
    v[SWITCH] = values[0];
    return is_configuring ? OK : ERROR;
}
int fmi3DoStep(double *v, double time, double span) { return step(v, time, span); }
#endif
